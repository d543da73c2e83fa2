"""Listings, and the formats that they are printed in."""
