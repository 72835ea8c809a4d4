"""Names, fetches and finds again the models on the Hugging Face hub."""
