"""Times settings, decides when enough is known, proves findings, and makes twin runs."""
