"""TRANSITIONAL"""

from fatsimd.tuning.profiles.cache import forget, subject_of
from fatsimd.tuning.profiles.profile import Profile, to_document, to_json
from fatsimd.tuning.profiles.profile import stored_profile as stored

__all__ = ["forget", "read_profile", "store", "stored", "subject_of", "to_document", "to_json"]
read_profile, store = Profile.read, Profile.save
