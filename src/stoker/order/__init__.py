"""The sample order: pure arithmetic that knows neither files nor values."""
