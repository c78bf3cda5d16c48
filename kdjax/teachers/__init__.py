"""Black boxes, the questions that they are asked, and their answers."""
