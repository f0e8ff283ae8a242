package backends

import (
	"bytes"
	"encoding/json"
	"errors"
	"net"
	"net/url"
	"regexp"
	"strings"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	maxValue = 64 << 10
	maxHost  = 255
)

var (
	errForm = errors.New("it is not host:port, an http(s) URL, or JSON with an Addr")
	errSize = errors.New("it is over 64 KiB")
	// hostText is stricter than netip, which takes any bytes for an IPv6 zone.
	hostText    = regexp.MustCompile(`^[\w.:%-]+$`)
	schemePorts = map[string]string{"http": "80", "h2c": "80", "https": "443"}
)

// parseAddress returns a registration's host:port, and never anything else:
// Caddy would expand a placeholder in it, or dial a socket that it names. Its
// errors do not repeat the value, which may hold a password.
func parseAddress(value []byte) (string, error) {
	if len(value) > maxValue {
		return "", errSize
	}
	text := string(bytes.TrimSpace(value))
	if strings.HasPrefix(text, "{") {
		// This is what etcd's naming/endpoints package writes. Op 1 is a removal.
		var update struct {
			Op   int
			Addr string
		}
		if json.Unmarshal(value, &update) != nil || update.Op != 0 {
			return "", errForm
		}
		text = update.Addr
	}
	if strings.Contains(text, "://") {
		u, err := url.Parse(text)
		if err != nil || schemePorts[u.Scheme] == "" {
			return "", errForm
		}
		if text = u.Host; u.Port() == "" {
			text = net.JoinHostPort(u.Hostname(), schemePorts[u.Scheme])
		}
	}
	host, _, err := net.SplitHostPort(text)
	if err != nil || len(host) > maxHost || !hostText.MatchString(host) || strings.Contains(text, "/") {
		return "", errForm
	}
	e, err := upstream.ParseEndpoint("http://"+text, false)
	if err != nil {
		return "", errForm
	}
	return e.Address, nil
}
