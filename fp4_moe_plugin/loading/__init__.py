"""From the tensors of a checkpoint to the experts of a layer, for every engine."""
