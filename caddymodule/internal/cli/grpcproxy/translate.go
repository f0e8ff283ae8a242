package grpcproxy

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// largestRequest is the bound of etcd_proxy's max_request_size.
const largestRequest = 1 << 30

// A translation is a Caddyfile that is being written from flags.
type translation struct {
	*Flags
	writer
	notes []string
}

func (t *translation) note(format string, args ...any) {
	t.notes = append(t.notes, fmt.Sprintf(format, args...))
}

// Translate returns the Caddyfile, and what the operator should know of it.
func (f *Flags) Translate() (caddyfile string, notes []string, _ error) {
	t := &translation{Flags: f}
	var errs []error
	f.set.Visit(func(flag *pflag.Flag) {
		if reason, noted := strings.CutPrefix(flag.Usage, noEffect); noted {
			t.note("--%s has no effect: %s", flag.Name, reason)
		} else if !writable(flag.Value.String()) {
			errs = append(errs, fmt.Errorf("--%s has a brace, a backtick or a control character, which would mean something else in a Caddyfile", flag.Name))
		}
	})
	clients, listenErr := parseListener("--listen-addr", f.listen, f.servesTLS())
	metrics, metricsErr := f.metricsListener()
	if metrics.port != "" && metrics.port == clients.port {
		metricsErr = errors.New("--metrics-addr and --listen-addr have the same port")
	}
	if err := errors.Join(append(errs, listenErr, metricsErr, f.check(), f.checkTLS())...); err != nil {
		return "", nil, err
	}

	t.block("", func() { t.writeGlobal(clients) })
	t.writeSite(clients, t.writeProxy)
	if f.metrics != "" {
		t.writeSite(metrics, func() {
			t.line("@health path /health /livez /readyz")
			t.line("etcd_proxy @health")
			t.line("@other not path /metrics /proxy/metrics")
			t.line("respond @other 404")
		})
	}
	return t.String(), t.notes, nil
}

func (f *Flags) check() error {
	endpoints, err := upstream.ParseEndpoints(f.endpoints, false)
	switch {
	case err != nil:
		return fmt.Errorf("--endpoints: %w", err)
	case len(endpoints) == 0 && f.srvDomain == "":
		return errors.New("--endpoints is empty")
	case f.skipVerify:
		return errors.New("--insecure-skip-tls-verify is refused: the proxy always verifies etcd's certificate; give its authority with --cacert")
	case (f.cert == "") != (f.key == ""):
		return errors.New("--cert and --key go together")
	case f.leasing != "":
		return errors.New("--experimental-leasing-prefix is refused: this proxy's writes would not end other proxies' leases on keys, " +
			"and they would serve stale values; remove it from every proxy")
	case f.srvName != "" && f.srvDomain == "":
		return errors.New("--discovery-srv-name needs --discovery-srv")
	case f.resolverPrefix != "" && f.advertise == "":
		return errors.New("--resolver-prefix needs --advertise-client-url")
	}
	return nil
}

// A listener is where a site is served. Its host is empty for every interface.
type listener struct {
	flag, host, port string
	secure           bool
}

var hostText = regexp.MustCompile(`^[\w.:%-]*$`)

func parseListener(flag, address string, secure bool) (listener, error) {
	host, port, err := net.SplitHostPort(address)
	if n, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil || n == 0 || !hostText.MatchString(host) {
		return listener{}, fmt.Errorf("%s: %q is not host:port, such as 127.0.0.1:23790", flag, address)
	}
	return listener{flag, host, port, secure}, nil
}

func (f *Flags) metricsListener() (listener, error) {
	if f.metrics == "" {
		return listener{}, nil
	}
	u, err := url.Parse(f.metrics)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https":
		return listener{}, errors.New("--metrics-addr is not an http or https URL, such as http://127.0.0.1:9090")
	case u.Scheme == "https" && !f.servesTLS():
		return listener{}, errors.New("--metrics-addr is https, which needs --cert-file or --auto-tls")
	}
	return parseListener("--metrics-addr", u.Host, u.Scheme == "https")
}

func (t *translation) writeGlobal(clients listener) {
	// grpc-proxy has no port through which its settings can be changed.
	t.line("admin {$CADDY_ADMIN:off}")
	t.line("persist_config off")
	if t.debug {
		t.line("debug")
	}
	t.writeGlobalTLS(clients)
	t.block("servers", func() {
		if t.servesTLS() {
			// grpc-proxy opens no UDP port for HTTP/3.
			t.line("protocols h1 h2")
		}
		if t.trustedCA != "" {
			// Clients that dial an IP address send no server name.
			t.line("strict_sni_host insecure_off")
		}
		t.block("listener_wrappers", func() { t.line("etcd") })
	})
	t.block("etcd", t.writeCluster)
}

func (t *translation) writeCluster() {
	serverName := ""
	if t.srvDomain == "" {
		t.line("endpoints", upstream.SplitList(t.endpoints...)...)
	} else {
		t.writeSRV()
		if !t.insecureDiscovery {
			serverName = t.srvDomain
		}
	}
	if t.autoSync > 0 {
		t.line("member_sync", t.autoSync.String())
	} else {
		t.line("member_sync off")
	}
	if t.ca != "" || t.cert != "" || serverName != "" {
		t.block("tls", func() {
			t.lineIfSet("ca", t.ca)
			t.lineIfSet("cert", t.cert)
			t.lineIfSet("key", t.key)
			t.lineIfSet("server_name", serverName)
		})
	}
	t.line("username {env.CADDY_ETCD_USERNAME}")
	t.line("password {env.CADDY_ETCD_PASSWORD}")
	if t.set.Changed("data-dir") {
		t.line("mirror_dir", filepath.Join(t.dataDir, "mirror"))
	}
}

func (t *translation) writeSRV() {
	if t.srvName == "" {
		t.line("srv", t.srvDomain)
	} else {
		t.block("srv "+quote(t.srvDomain), func() { t.line("name", t.srvName) })
	}
	if t.set.Changed("endpoints") {
		t.note("--endpoints has no effect: --discovery-srv says where the cluster is")
	}
	if t.insecureDiscovery && (t.ca != "" || t.cert != "") {
		t.note("--insecure-discovery: with --cacert or --cert, only the records of members with TLS are used")
	}
}

// writeSite writes a site with the pages that grpc-proxy has on each of its ports.
func (t *translation) writeSite(l listener, handlers func()) {
	t.line("")
	t.block(t.siteAddresses(l), func() {
		if strings.Contains(l.host, ":") {
			t.line("bind", "["+l.host+"]")
		} else {
			t.lineIfSet("bind", l.host)
		}
		if l.secure {
			t.writeTLS()
		}
		t.line("rewrite /proxy/health /health")
		t.line("metrics /metrics")
		t.line("metrics /proxy/metrics")
		handlers()
	})
}

func (t *translation) writeProxy() {
	if t.logCalls {
		t.line("log")
	}
	t.block("etcd_proxy", func() {
		if t.set.Changed("advertise-client-url") || t.resolverPrefix != "" {
			t.lineIfSet("advertise", t.advertise)
		}
		if t.resolverPrefix != "" {
			t.line("advertise_group", t.resolverPrefix)
			t.note("--resolver-prefix names a group of these proxies; they register under /_etcd/proxies/, and do not list etcd's own grpc-proxy")
		}
		t.lineIfSet("namespace", t.namespace)
		if t.ordering {
			t.line("reads mirror")
		}
		// Without a limit, etcd's client takes 2 MiB.
		t.line("max_request_size", strconv.Itoa(min(cmp.Or(max(0, t.maxSend), 2<<20), largestRequest)))
	})
}
