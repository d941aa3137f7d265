from nki import backend

backend.complete(globals())
