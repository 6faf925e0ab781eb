// cflags: -O1 -shared -fPIC -fno-omit-frame-pointer
// The native methods of `Scenes.java`. It declares the little that it needs of JNI, so that it builds with no JDK.

#include "spoil.c"

typedef void *const *const *Env;
// Places in the table of JNI functions.
enum { GET_STATIC_METHOD_ID = 113, CALL_STATIC_VOID_METHOD = 141 };

void Java_com_shop_Scenes_callBack(Env env, void *class) {
    void *(*find)(Env, void *, const char *, const char *) = (*env)[GET_STATIC_METHOD_ID];
    void (*call)(Env, void *, void *, ...) = (*env)[CALL_STATIC_VOID_METHOD];
    void *method = find(env, class, "calledBack", "()V");
    for (int turn = 0; turn < 10; turn++)
        call(env, class, method);
}

// Spoils the `Method` of `victim` and its `ConstMethod`. A method's id is the address of a word with the first's address.
void Java_com_shop_Scenes_spoil(Env env, void *class, double seconds) {
    uintptr_t **(*find)(Env, void *, const char *, const char *) = (*env)[GET_STATIC_METHOD_ID];
    uintptr_t *method = *find(env, class, "victim", "()V");
    spoil(method, 4, seconds / 2);
    spoil((uintptr_t *)method[1], 6, seconds / 2);
}
