"""What the test tiers share. It knows Millrace only as a user does: by its command line, the Kafka
protocol, its resources and its documented files.
"""
