"""The norms and softmax, which reduce each row and then rewrite it."""
