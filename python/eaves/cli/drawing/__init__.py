"""What the SVG charts share."""
