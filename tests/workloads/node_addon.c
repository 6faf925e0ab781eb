// cflags: -O1 -shared -fPIC
// The addon of `scenes.js`. It declares the little that it needs of Node-API, so that it builds with no headers.

#include "spoil.c"

int napi_create_function(void *env, const char *name, size_t length, void *code, void *data, void **result);
int napi_set_named_property(void *env, void *object, const char *name, void *value);
int napi_get_cb_info(void *env, void *call, size_t *count, void **arguments, void **receiver, void **data);
int napi_call_function(void *env, void *receiver, void *function, size_t count, void **arguments, void **result);
int napi_get_value_double(void *env, void *value, double *result);

void *call_back(void *env, void *call) {
    void *function = NULL, *receiver = NULL;
    napi_get_cb_info(env, call, &(size_t){1}, &function, &receiver, NULL);
    for (int turn = 0; turn < 10; turn++)
        napi_call_function(env, receiver, function, 0, NULL, NULL);
    return NULL;
}

// Spoils a function and its `SharedFunctionInfo`, which is its word number `place`.
// A value is the address of a word with the object's address plus 1.
static void *spoil_function(void *env, void *call) {
    void *arguments[3];
    double seconds, place;
    napi_get_cb_info(env, call, &(size_t){3}, arguments, NULL, NULL);
    napi_get_value_double(env, arguments[1], &seconds);
    napi_get_value_double(env, arguments[2], &place);
    uintptr_t *function = (uintptr_t *)(*(uintptr_t *)arguments[0] - 1);
    spoil(function, 5, seconds / 2);
    uintptr_t *shared = (uintptr_t *)(function[(int)place] - 1);
    spoil(shared, 6, seconds / 2);
    return NULL;
}

void *napi_register_module_v1(void *env, void *exports) {
    void *function;
    napi_create_function(env, NULL, 0, call_back, NULL, &function);
    napi_set_named_property(env, exports, "callBack", function);
    napi_create_function(env, NULL, 0, spoil_function, NULL, &function);
    napi_set_named_property(env, exports, "spoil", function);
    return exports;
}
