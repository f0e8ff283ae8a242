package caddymodule

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// A Limit is what each of some clients may use of one handler. What it leaves out is not limited.
// Keep-alives, revokes and unlocks never are.
type Limit struct {
	// Clients are "user:<etcd user>", "cert:<common name>" and "ip:<address or network>". A * stands
	// for any text. A name in full wins over the others, and among those the first wins.
	// Default: every client that no other Limit names.
	Clients []string `json:"clients,omitempty"`

	// Calls is for one second, and as many may come at once.
	Calls int64 `json:"calls,omitempty"`

	// Writes is the same for the calls that could change the cluster.
	Writes int64 `json:"writes,omitempty"`

	// ReadRate is the bytes of replies in one second. Streams are slowed to it, and
	// other calls are refused while the client is past it.
	ReadRate Size `json:"read_rate,omitempty"`

	// Watches is how many may be open.
	Watches int64 `json:"watches,omitempty"`
}

// reachesUsers is false of a limit that names only addresses and certificates.
func (l *Limit) reachesUsers() bool {
	return len(l.Clients) == 0 || slices.ContainsFunc(l.Clients, func(client string) bool {
		return !strings.HasPrefix(client, account.IP) && !strings.HasPrefix(client, account.Cert)
	})
}

func limitRules(all []*Limit) ([]account.Rule, error) {
	rules := make([]account.Rule, len(all))
	for i, l := range all {
		if l == nil {
			return nil, errors.New("an entry is null")
		}
		err := errors.Join(expandAll("clients", l.Clients), notNegative(map[string]int64{
			"calls": l.Calls, "writes": l.Writes, "read_rate": int64(l.ReadRate), "watches": l.Watches,
		}))
		if err != nil {
			return nil, err
		}
		rules[i] = account.Rule{Clients: l.Clients, Limit: account.Limit{Calls: l.Calls, Writes: l.Writes, ReadRate: int64(l.ReadRate), Watches: l.Watches}}
	}
	return rules, nil
}

// limits parses one "limit [<client...>] { ... }", and adds it to those before it.
func limits(to *[]*Limit) option {
	return option{repeats: true, parse: func(d *caddyfile.Dispenser) error {
		l := &Limit{Clients: d.RemainingArgs()}
		*to = append(*to, l)
		line := d.Line()
		err := options{"calls": count(&l.Calls), "writes": count(&l.Writes), "read_rate": size(&l.ReadRate), "watches": count(&l.Watches)}.parseBlock(d)
		if err == nil && len(l.Clients) == 0 && l.Calls|l.Writes|int64(l.ReadRate)|l.Watches == 0 {
			return lineError{fmt.Errorf("it needs a block with calls, writes, read_rate or watches, at %s:%d", d.File(), line)}
		}
		return err
	}}
}

const (
	auditWrites = "writes"
	auditAll    = "all"
)

// auditOption parses "audit [writes|all]".
func auditOption(to *string) option {
	return option{parse: func(d *caddyfile.Dispenser) error {
		if d.CountRemainingArgs() > 0 {
			return choice(to, auditWrites, auditAll).parse(d)
		}
		*to = auditWrites
		_, err := arguments(d)
		return err
	}}
}
