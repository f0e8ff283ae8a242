package relogin

import (
	"hash/maphash"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// A login that finds its token is quicker than one that does not, so a guesser could tell a wrong
// password by the first millisecond, and hang up. Each login that finds none therefore leaves a debt
// of one login's time, whether or not it gets to etcd. Whoever is more than a few logins in debt is
// given no kept token, and so learns nothing sooner than etcd would tell it.
//
// The debt is the user's, the source's, and that of the two together. A source that has logged in as
// the user answers only for the last, or anybody could slow a fleet's logins by guessing at them.

const (
	// freeMisses is how many logins' time a debt may reach.
	freeMisses = 4
	// maxDebt is how long suspicion outlasts the guessing.
	maxDebt = 2 * time.Second
	// debtSlots is the size of the table. Debtors that share a slot share their debt.
	debtSlots = 1 << 16
)

var debtSeed = maphash.MakeSeed()

// A debtor has a user, a source, or both.
type debtor struct{ user, source account.Name }

func (d debtor) hash() uint64 { return maphash.Comparable(debtSeed, d) }

type debt struct {
	// paidAt is in nanoseconds since the table was made.
	paidAt time.Duration
	// last is the start of the last digest that was counted. The same password again is no new guess.
	last [8]byte
	// proven is the hash of a user and a source that belong together.
	proven uint64
}

// guesses is the table of debts. The zero value is ready.
type guesses struct {
	mu     sync.Mutex
	madeAt time.Time
	debts  []debt
}

func (g *guesses) debtLocked(d debtor) *debt {
	if g.debts == nil {
		g.madeAt, g.debts = time.Now(), make([]debt, debtSlots)
	}
	return &g.debts[d.hash()%debtSlots]
}

func (l login) debtors() (both, user, source debtor) {
	return debtor{l.user, l.source}, debtor{user: l.user}, debtor{source: l.source}
}

// miss counts a login for which no token is kept.
func (g *guesses) miss(l login, loginTime time.Duration) {
	both, user, source := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, who := range []debtor{both, user, source} {
		d := g.debtLocked(who)
		if guess := [8]byte(l.digest[:8]); guess != d.last {
			now := time.Since(g.madeAt)
			d.last, d.paidAt = guess, min(max(d.paidAt, now)+loginTime, now+freeMisses*loginTime+maxDebt)
		}
	}
}

// succeed is for a login with the right password.
func (g *guesses) succeed(l login) {
	both, _, _ := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.debtLocked(both).proven = both.hash()
}

func (g *guesses) suspect(l login, loginTime time.Duration) bool {
	both, user, source := l.debtors()
	g.mu.Lock()
	defer g.mu.Unlock()
	owes := func(who debtor) bool { return g.debtLocked(who).paidAt-time.Since(g.madeAt) > freeMisses*loginTime }
	if g.debtLocked(both).proven == both.hash() {
		return owes(both)
	}
	return owes(both) || owes(user) || owes(source)
}
