"""Verdicts, hacking rules, scores and advantages, as pure functions over frozen records."""
