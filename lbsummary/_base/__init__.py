"""What every part may use: errors, warnings, terminal text, and what the environment says about the job."""
