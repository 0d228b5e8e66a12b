"""Private database servers."""
