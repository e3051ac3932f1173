"""Looking inside models and datasets: inspect, diff and stats, for commands and flows alike."""
