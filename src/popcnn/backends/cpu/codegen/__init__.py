"""From a plan to object code for any target. It reads no device, environment or cache."""
