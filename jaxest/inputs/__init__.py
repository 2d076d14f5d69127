"""From the containers, masks and labels that users pass to one checked problem."""
