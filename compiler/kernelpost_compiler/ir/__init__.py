"""The two intermediate representations, and the algebra and operations that they share."""
