"""What threads do together: pipelines, tile schedulers, reductions, epilogues."""
