"""What a block gains or costs in loss, on real data. Every run goes through the command line."""
