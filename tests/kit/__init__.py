"""What the tests share: back ends, masks, random problems, a dense oracle and the comparison."""
