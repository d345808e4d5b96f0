"""The rules that keep the ranks' models together. Each builds one `Step` around an update."""
