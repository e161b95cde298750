"""Running the models, in the standalone engine or in vLLM, and writing down what they did."""
