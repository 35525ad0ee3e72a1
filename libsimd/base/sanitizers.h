/* Which sanitizers instrument this build, as 0 or 1. gcc and clang each have their own way of saying. */
#ifndef FS_BASE_SANITIZERS_H
#define FS_BASE_SANITIZERS_H

#ifdef __has_feature
#define FS_HAS_FEATURE(name) __has_feature(name)
#else
#define FS_HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || FS_HAS_FEATURE(address_sanitizer)
#define FS_ADDRESS_SANITIZER 1
#include <sanitizer/asan_interface.h>
#else
#define FS_ADDRESS_SANITIZER 0
#define ASAN_POISON_MEMORY_REGION(data, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) ((void)0)
#endif

#if defined(__SANITIZE_THREAD__) || FS_HAS_FEATURE(thread_sanitizer)
#define FS_THREAD_SANITIZER 1
#else
#define FS_THREAD_SANITIZER 0
#endif

/* Such a build forces no inlining or unrolling: with a check at every access, one specialized kernel file
 * takes minutes to compile instead of seconds. */
#define FS_SANITIZED (FS_ADDRESS_SANITIZER || FS_THREAD_SANITIZER)

#endif
