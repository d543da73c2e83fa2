"""SwiGLU and the RMS norm, with their results quantised for the product that follows."""
