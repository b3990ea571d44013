"""Objects in S3, Google Cloud Storage, Azure, the Hugging Face Hub and on web servers.

The client, obstore, hangs in a forked child and keeps threads that cannot be ended. So it runs in
a small process of its own, the fetcher, which fills the machine's cache without touching the
trainer's GIL. `store`, `listing` and `link` run in the user's process; `fetcher`,
`clients`, `hub` and `keeper` run in the fetcher, and import no NumPy; `terms` is common to both.
"""
