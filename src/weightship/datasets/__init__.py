"""Chat datasets: reading their records, and measuring them in tokens."""
