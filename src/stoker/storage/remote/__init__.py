"""Objects in S3, Google Cloud Storage, Azure, the Hugging Face Hub and on web servers.

obstore hangs in a forked child and keeps threads that cannot be ended. So all requests are made in
a small process, the fetcher, which fills the machine's cache without touching the trainer's GIL.
`store`, `listing` and `link` run in the user's process, and `terms` and `hub_urls` in both. The
other modules run in the fetcher, and import no NumPy.
"""
