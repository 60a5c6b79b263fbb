"""The page that the `app` command serves. Only `layout` and `server` import Gradio."""
