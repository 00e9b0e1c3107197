"""The stages that are fitted after training and applied to the network's outputs."""
