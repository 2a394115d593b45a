/* The shared library exports what is marked KVX_API, and nothing else. */
#ifndef KVX_EXPORT_H_
#define KVX_EXPORT_H_

#define KVX_API __attribute__((visibility("default")))
#define KVX_PRIVATE __attribute__((visibility("hidden")))

#endif
