"""Turns an update, traced once as for one device, into the graph of a block on a strategy's."""
