"""Tables, plots and the HTML page, from records alone. Nothing here imports torch."""
