"""Real clients and Kafka's own tools against three brokers. `drivers/README.md` has the contract
that lets one test run with every client.
"""
