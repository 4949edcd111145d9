"""The default command: its rules, its budget, and how the sources weigh or choose models."""
