"""Orders of ops. Finding an order is apart from measuring it, which the scheduler does."""
