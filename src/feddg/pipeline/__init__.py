"""Plans and runs jobs, for the DVC stages and the command line alike."""
