// The little that the plugin needs from MinGW's runtime, which Zig would take minutes to compile for each wheel.
// The rest comes straight from Windows's own C library.
#ifdef _WIN32
#include <stdarg.h>
#include <stdio.h>
#include <wchar.h>

enum { STANDARD_SNPRINTF = _CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR };

int DllMainCRTStartup(void *module, unsigned long reason, void *reserved) {
    return (void)module, (void)reason, (void)reserved, 1;
}

int vsnprintf(char *text, size_t size, const char *format, va_list arguments) {
    return __stdio_common_vsprintf(STANDARD_SNPRINTF, text, size, format, NULL, arguments);
}

#define RETURN_WITH_ARGUMENTS(call) \
    va_list arguments;              \
    va_start(arguments, format);    \
    int length = call;              \
    va_end(arguments);              \
    return length

int snprintf(char *text, size_t size, const char *format, ...) {
    RETURN_WITH_ARGUMENTS(vsnprintf(text, size, format, arguments));
}

int swprintf(wchar_t *text, size_t size, const wchar_t *format, ...) {
    RETURN_WITH_ARGUMENTS(__stdio_common_vswprintf(STANDARD_SNPRINTF, text, size, format, NULL, arguments));
}

int fprintf(FILE *file, const char *format, ...) {
    RETURN_WITH_ARGUMENTS(__stdio_common_vfprintf(0, file, format, NULL, arguments));
}
#endif
