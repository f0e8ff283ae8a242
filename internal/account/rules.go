package account

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"

	"github.com/caddyetcd/caddy-etcd/internal/wildcard"
)

// A Limit is what each of some clients may use. A zero is no limit.
type Limit struct {
	// Calls, Writes and ReadRate, which is in bytes, are for one second.
	Calls, Writes, ReadRate int64
	Watches                 int64
}

// A Rule gives a Limit to the clients that it names or, if it names none, to all others.
type Rule struct {
	Clients []string
	Limit   Limit
}

// Rules are one handler's. A name that is given in full wins over any pattern, and among
// patterns the first wins.
type Rules struct {
	// Scope must be set before they are put in force.
	Scope    *Scope
	exact    map[Name]*Limit
	patterns []pattern
	others   *Limit
}

type pattern struct {
	matches func(name string) bool
	limit   *Limit
}

// A Scope stands for a handler and for those that replace it. A client has one allowance in each.
type Scope struct {
	_ byte // Values of no size may share their address.
}

// A Policy is the Rules that are in force for some calls. The zero Policy has none yet.
type Policy struct{ atomic.Pointer[Rules] }

var unlimited Limit

// NewRules checks the clients' names.
func NewRules(rules []Rule) (*Rules, error) {
	rs := &Rules{exact: map[Name]*Limit{}, others: &unlimited}
	given := map[string]bool{}
	for _, rule := range rules {
		if len(rule.Clients) == 0 && rs.others != &unlimited {
			return nil, errors.New("only one block may name no client")
		} else if len(rule.Clients) == 0 {
			rs.others = &rule.Limit
		}
		for _, client := range rule.Clients {
			if given[client] {
				return nil, fmt.Errorf("%q is given twice", client)
			}
			given[client] = true
			if err := rs.add(client, &rule.Limit); err != nil {
				return nil, err
			}
		}
	}
	return rs, nil
}

func (rs *Rules) add(client string, limit *Limit) error {
	kind, who, _ := strings.Cut(client, ":")
	kind += ":"
	known := (kind == User || kind == Cert || kind == IP) && who != ""
	switch {
	case strings.HasSuffix(client, ","), strings.Contains(client, ","+kind):
		return fmt.Errorf("%q is not a client; separate clients with spaces only", client)
	case !known && !strings.HasPrefix(client, "*"):
		return fmt.Errorf("%q is not a client; write user:<etcd user>, cert:<common name> or ip:<address>", client)
	case wildcard.In(client):
		rs.patterns = append(rs.patterns, pattern{wildcard.Compile(client), limit})
	case kind == IP && who != Local:
		return rs.addAddress(who, limit)
	default:
		rs.exact[NameOf(kind, who)] = limit
	}
	return nil
}

// Local stands in a Name for the address of a client that has none, as on a Unix socket.
const Local = "local"

func (rs *Rules) addAddress(text string, limit *Limit) error {
	if address, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		rs.exact[NameOf(IP, address.Unmap().String())] = limit
		return nil
	}
	network, err := netip.ParsePrefix(text)
	if err != nil {
		return fmt.Errorf("%q is not an IP address without a port, or a network such as 10.0.0.0/8", text)
	}
	inNetwork := func(name string) bool {
		text, isIP := strings.CutPrefix(name, IP)
		address, err := netip.ParseAddr(text)
		return isIP && err == nil && network.Contains(address)
	}
	rs.patterns = append(rs.patterns, pattern{inNetwork, limit})
	return nil
}

func (rs *Rules) limitOf(name Name) *Limit {
	if limit := rs.exact[name]; limit != nil {
		return limit
	}
	for _, p := range rs.patterns {
		if p.matches(string(name)) {
			return p.limit
		}
	}
	return rs.others
}
