"""Serve calls from the database. Nothing here searches, or imports TVM's compiler or XGBoost."""
