"""Components with weights, and the layers that they share."""
