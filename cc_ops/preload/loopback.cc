// Preloaded into mpirun for a job on one host. Open MPI listens on all interfaces, whichever it is
// told to use, and has no setting against that.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" __attribute__((visibility("default"))) int bind(int socket, const sockaddr* address,
                                                           socklen_t length) noexcept {
  sockaddr_in four;
  sockaddr_in6 six;
  if (address->sa_family == AF_INET) {
    four = *reinterpret_cast<const sockaddr_in*>(address);
    if (four.sin_addr.s_addr == htonl(INADDR_ANY)) four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address = reinterpret_cast<const sockaddr*>(&four);
  } else if (address->sa_family == AF_INET6) {
    six = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr)) six.sin6_addr = in6addr_loopback;
    address = reinterpret_cast<const sockaddr*>(&six);
  }
  return static_cast<int>(syscall(SYS_bind, socket, address, length));
}
