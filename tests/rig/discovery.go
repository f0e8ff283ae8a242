package rig

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// DiscoveryOptions are the parts of a Caddyfile with one etcd_discovery site.
type DiscoveryOptions struct {
	// Cluster is the lines of the etcd block. The default is "embedded".
	Cluster string
	// Handler is the lines of the etcd_discovery block.
	Handler string
	// Site is other directives for the site.
	Site string
	// Global is other global options.
	Global string
	// TLS makes the site https, and is what the rig connects with. Site must then
	// name the certificate.
	TLS *tls.Config
	// Binary and GoServer are as in Config.
	Binary   string
	GoServer bool
}

// A Discovery is a Caddy that serves etcd_discovery.
type Discovery struct {
	*Caddy
	// Addr is the service's host:port, and URL is that with its scheme.
	Addr, URL string

	site site
}

// StartDiscovery starts a discovery service and waits until it is healthy.
func StartDiscovery(tb TB, options DiscoveryOptions) *Discovery {
	tb.Helper()
	s := site{Addr(tb), options.TLS}
	d := &Discovery{Addr: s.addr, URL: s.url(), site: s}
	d.Caddy = StartCaddy(tb, d.configOf(options))
	d.WaitReady()
	return d
}

// WaitReady waits until /health answers 200.
func (d *Discovery) WaitReady() {
	d.tb.Helper()
	d.await("to be healthy", func() bool { return d.site.answers("/health") })
}

// Reconfigure reloads the service on the same address.
func (d *Discovery) Reconfigure(options DiscoveryOptions) error { return d.Reload(d.configOf(options)) }

// Request returns the status and body of a request to the service, which has a
// form as its body unless that is empty.
func (d *Discovery) Request(method, path, form string) (int, string) {
	d.tb.Helper()
	status, body, err := d.site.do(patience, method, path, http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}, form)
	if err != nil {
		d.tb.Fatalf("the discovery service: %v", err)
	}
	return status, body
}

// Mint returns a new token for a cluster of size members.
func (d *Discovery) Mint(size int) string {
	d.tb.Helper()
	status, body := d.Request(http.MethodGet, fmt.Sprint("/new?size=", size), "")
	if status != http.StatusOK {
		d.tb.Fatalf("minting a token: status %d: %s", status, body)
	}
	return path.Base(body)
}

// WaitRegistered waits until n members are registered under a token.
func (d *Discovery) WaitRegistered(token string, n int) {
	d.tb.Helper()
	d.await(fmt.Sprintf("to list %d members", n), func() bool {
		body, ok := d.site.probe("/" + token)
		return ok && strings.Count(body, `"value":`) == n
	})
}

func (d *Discovery) configOf(o DiscoveryOptions) Config {
	if o.Cluster == "" {
		o.Cluster = "embedded"
	}
	return Config{
		Global:   fmt.Sprintf("etcd {\n%s\n}\n%s", o.Cluster, o.Global),
		Sites:    fmt.Sprintf("%s {\n%s\netcd_discovery {\n%s\n}\n}", strings.Replace(d.URL, "127.0.0.1", "", 1), o.Site, o.Handler),
		Binary:   o.Binary,
		GoServer: o.GoServer,
	}
}

// A Joiner is an etcd member that learns of its peers from a discovery service.
type Joiner struct {
	*Process
	Name string
	// Addr and PeerAddr are host:port.
	Addr, PeerAddr string
}

// StartJoiner starts the etcd at binary, and does not wait. The flags name the
// discovery service, and override the rig's.
func StartJoiner(tb TB, binary, name string, flags ...string) *Joiner {
	tb.Helper()
	j := &Joiner{Name: name, Addr: Addr(tb), PeerAddr: Addr(tb)}
	j.Process = Start(tb, "etcd "+name, nil, slices.Concat([]string{
		binary, "--name=" + name, "--data-dir=" + filepath.Join(tb.TempDir(), "data"), "--unsafe-no-fsync",
		"--listen-client-urls=http://" + j.Addr, "--advertise-client-urls=http://" + j.Addr,
		"--listen-peer-urls=http://" + j.PeerAddr, "--initial-advertise-peer-urls=http://" + j.PeerAddr,
	}, flags)...)
	return j
}

// WaitReady waits until the member is healthy, which takes a quorum.
func (j *Joiner) WaitReady() {
	j.tb.Helper()
	j.await("to be healthy", func() bool { return site{addr: j.Addr}.answers("/health") })
}

// WaitLogged waits until the log holds text. The member may have exited.
func (j *Joiner) WaitLogged(text string) {
	j.tb.Helper()
	Eventually(j.tb, fmt.Sprintf("%s to log %q", j.name, text), func() bool { return strings.Contains(j.Log(), text) })
}
