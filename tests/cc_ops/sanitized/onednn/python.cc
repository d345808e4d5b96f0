// Python's own program, to be linked with the sanitizers.
extern "C" int _Py_UnixMain(int count, char** arguments);

int main(int count, char** arguments) { return _Py_UnixMain(count, arguments); }
