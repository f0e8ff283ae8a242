// Package grpcproxy turns a command line of "etcd grpc-proxy start" into a Caddyfile.
//
// Each flag is translated, has a note that says why it means nothing here, or is refused.
// None that decides who gets in, or whom the proxy trusts, is merely noted.
package grpcproxy

import (
	"math"
	"time"

	"github.com/spf13/pflag"
)

// Flags are grpc-proxy's, with its types and defaults.
type Flags struct {
	set *pflag.FlagSet

	// Towards etcd.
	endpoints          []string
	autoSync           time.Duration
	srvDomain, srvName string
	insecureDiscovery  bool
	ca, cert, key      string
	skipVerify         bool

	// Towards clients.
	listen, advertise  string
	resolverPrefix     string
	resolverTTL        int
	namespace, leasing string
	ordering           bool
	maxSend            int

	// TLS towards clients.
	certFile, keyFile, trustedCA, crl string
	autoTLS                           bool
	minTLS, maxTLS                    string
	ciphers                           []string

	dataDir, metrics string
	debug, logCalls  bool
}

// NewFlags defines the flags in set.
func NewFlags(set *pflag.FlagSet) *Flags {
	f := &Flags{set: set}
	set.StringSliceVar(&f.endpoints, "endpoints", []string{"127.0.0.1:2379"}, "The addresses of etcd's members")
	set.DurationVar(&f.autoSync, "endpoints-auto-sync-interval", 0, "How often to learn more endpoints from the member list; 0 is never")
	set.StringVar(&f.srvDomain, "discovery-srv", "", "A domain whose SRV records list the members")
	set.StringVar(&f.srvName, "discovery-srv-name", "", "A suffix for the service in those records")
	set.BoolVar(&f.insecureDiscovery, "insecure-discovery", false, "Take records of members that have no TLS, or no certificate for the domain")
	set.StringVar(&f.ca, "cacert", "", "The authorities of etcd's certificates")
	set.StringVar(&f.cert, "cert", "", "The certificate to present to etcd")
	set.StringVar(&f.key, "key", "", "The key of that certificate")
	set.BoolVar(&f.skipVerify, "insecure-skip-tls-verify", false, "Refused; give --cacert")

	set.StringVar(&f.listen, "listen-addr", "127.0.0.1:23790", "The host:port on which to serve clients")
	set.StringVar(&f.advertise, "advertise-client-url", "127.0.0.1:23790", "The address in the member list; if not given, the one that the client used")
	set.StringVar(&f.resolverPrefix, "resolver-prefix", "", "The name of a group of proxies that list each other")
	set.IntVar(&f.resolverTTL, "resolver-ttl", 0, "No effect: a dead proxy stays listed for 10s")
	set.StringVar(&f.namespace, "namespace", "", "A prefix for every key, which clients never see")
	set.StringVar(&f.leasing, "experimental-leasing-prefix", "", "Refused")
	set.BoolVar(&f.ordering, "experimental-serializable-ordering", false, "Answer reads from the mirror, which are never stale")
	set.IntVar(&f.maxSend, "max-send-bytes", 1536<<10, "The size of the largest request")

	set.StringVar(&f.certFile, "cert-file", "", "The certificate to present to clients")
	set.StringVar(&f.keyFile, "key-file", "", "The key of that certificate")
	set.StringVar(&f.trustedCA, "trusted-ca-file", "", "The authorities of the certificates that clients must present")
	set.StringVar(&f.crl, "client-crl-file", "", "A list of clients' certificates that are revoked")
	set.BoolVar(&f.autoTLS, "auto-tls", false, "Serve TLS with a certificate from Caddy's internal authority")
	set.StringVar(&f.minTLS, "tls-min-version", "TLS1.2", "TLS1.2 or TLS1.3")
	set.StringVar(&f.maxTLS, "tls-max-version", "", "TLS1.2 or TLS1.3")
	set.StringSliceVar(&f.ciphers, "listen-cipher-suites", nil, "The cipher suites for clients on TLS 1.2")

	set.StringVar(&f.dataDir, "data-dir", "default.proxy", "Where the mirror and generated certificates go; if not given, Caddy's data directory")
	set.StringVar(&f.metrics, "metrics-addr", "", "A further URL at which to serve /metrics and /health")
	set.BoolVar(&f.debug, "debug", false, "Log at debug level")
	set.BoolVar(&f.logCalls, "experimental-enable-grpc-logging", false, "Log every call, without its messages")

	const pingsEtcd = noEffect + "the proxy pings etcd after 10s of silence while a call is open, and waits 5s"
	set.Duration("dial-keepalive-time", 0, pingsEtcd)
	set.Duration("dial-keepalive-timeout", 20*time.Second, pingsEtcd)
	set.Bool("permit-without-stream", false, pingsEtcd)
	const findsDeadClients = noEffect + "TCP keep-alives find dead clients"
	set.Duration("grpc-keepalive-interval", 2*time.Hour, findsDeadClients)
	set.Duration("grpc-keepalive-timeout", 20*time.Second, findsDeadClients)
	set.Duration("grpc-keepalive-min-time", 5*time.Second, noEffect+"a client is cut off only for a flood of pings")
	set.Uint32("max-concurrent-streams", math.MaxUint32, noEffect+"a connection may have 10,000 streams")
	set.Int("max-recv-bytes", math.MaxInt32, noEffect+"large replies wait their turn within 1GiB of memory")
	set.Uint("self-signed-cert-validity", 1, noEffect+"Caddy renews its certificates")
	set.Bool("enable-pprof", false, noEffect+"/debug/pprof/ is on the admin API, which CADDY_ADMIN turns on")
	return f
}

// noEffect starts the usage of a flag that is only noted. The rest of it is the note.
const noEffect = "No effect: "
