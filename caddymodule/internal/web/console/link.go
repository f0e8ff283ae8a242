package console

import (
	"context"
	"net/http"
	"time"

	"go.uber.org/zap"
)

// While etcd's auth is off, nothing in a request shows that it is the operator's: a relay on this
// machine makes everybody local, and a client certificate may be a tenant's. So the visitor proves
// that it can reach Caddy's admin API, which hands out links.
//
// A link has a ticket in its fragment, which a browser puts in no request and no Referer. The page
// trades the ticket for a pass, which it keeps in the cookie. That spends the ticket, so what stays in
// a terminal or in the browser's list of visited pages opens nothing. Both are only in memory.
const (
	// TicketLife is how long a link that has not been used is good for.
	TicketLife = 10 * time.Minute
	passLife   = 24 * time.Hour

	maxTickets = 1000
	maxPasses  = 1000
)

var errSpentTicket = &refusal{status: http.StatusForbidden, Needs: needsLink,
	Message: "That link has been used, has expired, or is from before Caddy restarted. Get a new one."}

// Link returns a link that lets one browser in. Page is the URL of the console's page.
func (c *Console) Link(page string) string { return page + "#ticket=" + c.gate.tickets.issue() }

// enter trades a ticket for a pass.
func (c *Console) enter(call call) error {
	ctx, cancel := context.WithTimeout(call.Context(), loginTimeout)
	defer cancel()
	var form struct{ Ticket string }
	if err := call.decode(ctx, &form); err != nil {
		return refuse(http.StatusBadRequest, `Send {"ticket": …}, in at most %d bytes.`, maxLoginBytes)
	}
	if _, byLogin := c.gate.mode(ctx); byLogin {
		return errLogIn
	}
	if !c.gate.tickets.take(form.Ticket) {
		return errSpentTicket
	}
	call.Log.Info("a visitor entered the console by a link", zap.String("client_ip", call.ClientIP))
	call.answerWithCookie(c.gate.passes.issue())
	return nil
}
