// cflags: -O1 -shared -fPIC
// One of two libraries for `plugin_host` that differ only in this name.
#include "spin.h"

SPINNER(work_b)
