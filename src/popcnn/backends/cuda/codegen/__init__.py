"""From a plan and a `Target` to source and launches, with no device, environment or cache."""
