"""The algebra of triangles and what runs it. Of the rest, it imports only `status`."""
