"""Objects in S3, Google Cloud Storage, Azure, the Hugging Face Hub and on web servers.

obstore hangs in a forked child and starts threads that cannot be stopped. So all requests are made
in a small child process, the fetcher, which fills the machine's cache without taking the trainer's
GIL. `store`, `listing` and `connection` run in the user's process, and `protocol` and `hub_urls` in
both. The other modules run in the fetcher, and do not import NumPy.
"""
