"""The passes for rows on a GPU. Each has the name and meaning of its twin on the host."""
